// Writes records.root, whose branch types uproot cannot write. Run `root -l -b -q write_records.C+` in this directory.
#include <TFile.h>
#include <TTree.h>

#include <vector>

struct ElementLink {
  unsigned int m_persKey, m_persIndex;
};

#ifdef __CLING__
#pragma link C++ class ElementLink+;
#pragma link C++ class std::vector<ElementLink>+;
#pragma link C++ class std::vector<std::vector<ElementLink>>+;
#pragma link C++ class std::vector<std::vector<float>>+;
#endif

void write_records() {
  TFile file("records.root", "RECREATE");
  TTree tree("events", "");
  std::vector<std::vector<ElementLink>> links = {{{7, 2}, {0, 0}}, {}};
  std::vector<std::vector<float>> covariance = {{1, 4}, {9, 16}};
  float beam[2] = {1, 2};
  tree.Branch("Jets.GhostTrack", &links);
  tree.Branch("Tracks.covariance", &covariance);
  tree.Branch("beam", beam, "x/F:y/F");
  tree.Fill();
  links = {{{7, 5}}};
  covariance = {};
  beam[1] = 3;
  tree.Fill();
  tree.Write();
}
