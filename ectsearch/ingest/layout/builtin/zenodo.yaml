# Zenodo records 4044628 and 13350327: one entry per jet.
units: {momentum: GeV, length: mm}
jets: {pt: jet_pt, eta: jet_eta, phi: jet_phi, mass: jet_M}
label: {column: jet_flav, b: 5, c: 4, light: 0, tau: 15}
tracks:
  pt: trk_pt
  eta: [trk_eta, arcsinh(trk_ctgtheta)]
  phi: trk_phi
  charge: trk_charge
  d0: trk_d0
  z0: trk_z0
  d0_error: trk_d0err
  z0_error: trk_z0err
truth:
  track_vertex: trk_vtx_index
  vertex_flight: true_vtx_L3D
optional: [errors, truth]
