# JetClass: one entry per large-radius jet, with one list of charged and neutral particles.
units: {momentum: GeV, length: mm}
jets:
  pt: jet_pt
  eta: jet_eta
  phi: jet_phi
  mass: sqrt(maximum(jet_energy ** 2 - (jet_pt * cosh(jet_eta)) ** 2, 0))
label:
  classes:
    hbb: label_Hbb
    hcc: label_Hcc
    hgg: label_Hgg
    h4q: label_H4q
    hqql: label_Hqql
    zqq: label_Zqq
    wqq: label_Wqq
    tbqq: label_Tbqq
    tbl: label_Tbl
    qcd: label_QCD
tracks:
  valid: part_charge != 0
  measured: part_d0err > 0 and part_dzerr > 0
  keep_neutral: true  # keeps the charged particles without errors
  pt: &pt hypot(part_px, part_py)
  eta: &eta arcsinh(part_pz / hypot(part_px, part_py))  # part_deta is multiplied by the sign of jet_eta
  phi: &phi arctan2(part_py, part_px)
  charge: part_charge
  d0: part_d0val
  z0: part_dzval
  d0_error: part_d0err
  z0_error: part_dzerr
  features:
    is_electron: {value: part_isElectron, parity: even, optional: true}
    is_muon: {value: part_isMuon, parity: even, optional: true}
collections:
  neutrals:
    valid: part_charge == 0
    pt: *pt
    eta: *eta
    phi: *phi
    features:
      is_photon: {value: part_isPhoton, parity: even, optional: true}
spectators:
  soft_drop_mass: {value: jet_sdmass, optional: true}
