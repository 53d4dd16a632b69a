# ATLAS JetSet (CERN open data record 93940): HDF5, one row per jet, tracks padded to a fixed length.
units:
  momentum: MeV
  length: mm
  unchecked: [track_pt]  # the mock files of atlas-ftag-tools sample qOverP between 0 and 1
jets:
  pt: jets.pt
  eta: jets.eta
  phi: [jets.phi, 0]
  mass: [jets.mass, 0]
  event: jets.eventNumber
label: {column: jets.HadronConeExclTruthLabelID, b: 5, c: 4, light: 0, tau: 15}
tracks:
  valid: tracks.valid
  pt: [tracks.pt, 1 / abs(tracks.qOverP) / cosh(jets.eta + tracks.deta)]
  eta: jets.eta + tracks.deta
  phi: [jets.phi + tracks.dphi, tracks.dphi]
  charge: sign(tracks.qOverP)
  d0: -tracks.d0  # ATLAS puts the perigee at (-d0 sin φ, d0 cos φ)
  z0:
    - tracks.z0SinTheta / sin(tracks.theta)
    - tracks.z0SinTheta * cosh(jets.eta + tracks.deta)
  d0_error: tracks.d0Uncertainty
  z0_error:
    - tracks.z0SinThetaUncertainty / sin(tracks.theta)
    - tracks.z0SinThetaUncertainty * cosh(jets.eta + tracks.deta)
  features:
    pixel_hits: {value: tracks.numberOfPixelHits, parity: even, optional: true}
    sct_hits: {value: tracks.numberOfSCTHits, parity: even, optional: true}
    innermost_pixel_hits: {value: tracks.numberOfInnermostPixelLayerHits, parity: even, optional: true}
    next_to_innermost_hits: {value: tracks.numberOfNextToInnermostPixelLayerHits, parity: even, optional: true}
    innermost_shared_hits: {value: tracks.numberOfInnermostPixelLayerSharedHits, parity: even, optional: true}
    innermost_split_hits: {value: tracks.numberOfInnermostPixelLayerSplitHits, parity: even, optional: true}
    pixel_shared_hits: {value: tracks.numberOfPixelSharedHits, parity: even, optional: true}
    pixel_split_hits: {value: tracks.numberOfPixelSplitHits, parity: even, optional: true}
    sct_shared_hits: {value: tracks.numberOfSCTSharedHits, parity: even, optional: true}
    pixel_holes: {value: tracks.numberOfPixelHoles, parity: even, optional: true}
    sct_holes: {value: tracks.numberOfSCTHoles, parity: even, optional: true}
    # The PDG ID of the reconstructed electron or muon that uses the track.
    lepton: {value: abs(tracks.leptonID), categories: [0, 11, 13], parity: even, optional: true}
  targets:
    # Pile-up, fake, primary, from b, from b via c, from c, from τ, other secondary.
    origin: {value: tracks.ftagTruthOriginLabel, categories: [0, 1, 2, 3, 4, 5, 6, 7], optional: true}
references:
  gn2: {b: jets.GN2v01_pb, c: jets.GN2v01_pc, light: jets.GN2v01_pu, optional: true}
  dl1d: {b: jets.DL1dv01_pb, c: jets.DL1dv01_pc, light: jets.DL1dv01_pu, optional: true}
truth: {track_vertex: tracks.ftagTruthVertexIndex}
optional: [errors, event, truth]
