# CMS PFNano: one entry per event, with tables that link jets to particle-flow candidates and to vertices.
units: {momentum: GeV, length: cm, unchecked: [track_z0]}  # pile-up tracks originate far from the primary vertex
jets: {pt: Jet_pt, eta: Jet_eta, phi: Jet_phi, mass: Jet_mass}
label: {column: Jet_hadronFlavour, b: 5, c: 4, light: 0}
tracks:
  measured: PFCands_d0Err != -1
  pt: PFCands_pt
  eta: PFCands_eta
  phi: PFCands_phi
  charge: PFCands_charge
  d0: -PFCands_d0  # CMS defines dxy as y cos φ - x sin φ
  z0: PFCands_dz
  d0_error: PFCands_d0Err
  z0_error: PFCands_dzErr
  features:
    # PFCands_pdgId is assigned by the reconstruction. It is not generator truth.
    particle_type: {value: abs(PFCands_pdgId), categories: [11, 13, 211], parity: even, optional: true}
    puppi_weight: {value: PFCands_puppiWeight, parity: even, optional: true}
    lost_inner_hits: {value: PFCands_lostInnerHits, categories: [-1, 0, 1, 2], parity: even, optional: true}
    normalised_chi2: {value: PFCands_trkChi2, parity: even, optional: true}
    quality: {value: PFCands_trkQuality, parity: even, optional: true}
    primary_vertex_association: {value: PFCands_pvAssocQuality, parity: even, optional: true}
association: {jet_index: JetPFCands_jetIdx, track_index: JetPFCands_pFCandsIdx}
collections:
  neutrals:
    optional: true
    valid: PFCands_charge == 0
    pt: PFCands_pt
    eta: PFCands_eta
    phi: PFCands_phi
    association: {jet_index: JetPFCands_jetIdx, track_index: JetPFCands_pFCandsIdx}
    features:
      # Forward hadronic and electromagnetic deposits, photon, neutral hadron.
      particle_type: {value: abs(PFCands_pdgId), categories: [1, 2, 22, 130], parity: even}
      puppi_weight: {value: PFCands_puppiWeight, parity: even, optional: true}
  # JetSVs has no η, and its link to the table SV is -1 for the vertices that NanoAOD does not store.
  secondary_vertices:
    optional: true
    pt: JetSVs_pt
    association: {jet_index: JetSVs_jetIdx}
    features:
      mass: {value: JetSVs_mass, parity: even}
      track_count: {value: JetSVs_ntracks, parity: even}
      normalised_chi2: {value: JetSVs_normchi2, parity: even, optional: true}
      distance_2d: {value: JetSVs_dxy, parity: even, optional: true}
      significance_2d: {value: JetSVs_dxysig, parity: even, optional: true}
      distance_3d: {value: JetSVs_d3d, parity: even}
      significance_3d: {value: JetSVs_d3dsig, parity: even, optional: true}
      cos_pointing_angle: {value: JetSVs_costhetasvpv, parity: even, optional: true}
      delta_phi: {value: JetSVs_phirel, parity: odd-phi, optional: true}
      delta_r: {value: JetSVs_deltaR + 0.5, parity: even, optional: true}  # the file stores ΔR - 0.5
references:
  deepjet: {discriminant: Jet_btagDeepFlavB, optional: true}
vertices: {flight: JetSVs_d3d, tracks: JetSVs_ntracks, jet_index: JetSVs_jetIdx}
optional: [vertices]
