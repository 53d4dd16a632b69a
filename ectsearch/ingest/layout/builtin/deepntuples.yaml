# CMS DeepNtuples: one entry per jet, with lists of charged candidates, neutral candidates and secondary vertices.
# The columns *_etarel, *_phirel, *_ptrel and *_deltaR are not read: they have offsets that depend on the configuration.
units: {momentum: GeV, length: cm}
jets:
  pt: jet_pt  # uncorrected
  eta: jet_eta
  phi: jet_phi
  mass: jet_mass
  event: event_no
label:
  classes:
    b: [isB, isBB, isGBB, isLeptonicB, isLeptonicB_C]
    c: [isC, isCC, isGCC]
    light: [isUD, isS, isG]
tracks:
  pt: Cpfcan_pt
  eta: Cpfcan_eta
  phi: Cpfcan_phi
  # Cpfcan_dxy is an absolute value, so the file has no signed d0. The lifetime-signed impact parameters are features.
  features:
    ip_2d: {value: Cpfcan_BtagPf_trackSip2dVal, parity: even}
    ip_2d_significance: {value: Cpfcan_BtagPf_trackSip2dSig, parity: even}
    ip_3d: {value: Cpfcan_BtagPf_trackSip3dVal, parity: even}
    ip_3d_significance: {value: Cpfcan_BtagPf_trackSip3dSig, parity: even}
    dz: {value: Cpfcan_dz, parity: odd-z, optional: true}
    jet_axis_distance: {value: Cpfcan_BtagPf_trackJetDistVal, parity: even, optional: true}
    is_electron: {value: Cpfcan_isEl, parity: even, optional: true}
    is_muon: {value: Cpfcan_isMu, parity: even, optional: true}
    puppi_weight: {value: Cpfcan_puppiw, parity: even, optional: true}
    pixel_hits: {value: Cpfcan_numberOfPixelHits, parity: even, optional: true}
    lost_inner_hits: {value: Cpfcan_lostInnerHits, parity: even, optional: true}
    normalised_chi2: {value: Cpfcan_chi2, parity: even, optional: true}
    quality: {value: Cpfcan_quality, parity: even, optional: true}
    primary_vertex_association: {value: Cpfcan_VTX_ass, parity: even, optional: true}
collections:
  neutrals:
    optional: true
    pt: Npfcan_pt
    eta: Npfcan_eta
    phi: Npfcan_phi
    features:
      is_photon: {value: Npfcan_isGamma, parity: even, optional: true}
      hadronic_fraction: {value: Npfcan_HadFrac, parity: even, optional: true}
      puppi_weight: {value: Npfcan_puppiw, parity: even, optional: true}
  secondary_vertices:
    optional: true
    pt: sv_pt
    eta: sv_eta
    phi: sv_phi
    features:
      mass: {value: sv_mass, parity: even, optional: true}
      track_count: {value: sv_ntracks, parity: even, optional: true}
      normalised_chi2: {value: sv_normchi2, parity: even, optional: true}
      distance_2d: {value: sv_dxy, parity: even, optional: true}
      significance_2d: {value: sv_dxysig, parity: even, optional: true}
      distance_3d: {value: sv_d3d, parity: even, optional: true}
      significance_3d: {value: sv_d3dsig, parity: even, optional: true}
      cos_pointing_angle: {value: sv_costhetasvpv, parity: even, optional: true}
vertices: {flight: sv_d3d, tracks: sv_ntracks}
optional: [event, vertices]
