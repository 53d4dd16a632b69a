# ATLAS DAOD_PHYSLITE: one entry per event, with ghost-associated tracks. The format keeps only a thinned track list.
tree: CollectionTree
units: {momentum: MeV, length: mm, unchecked: [track_z0]}  # pile-up tracks originate far from the primary vertex
jets:
  pt: AnalysisJetsAuxDyn.pt
  eta: AnalysisJetsAuxDyn.eta
  phi: AnalysisJetsAuxDyn.phi
  mass: AnalysisJetsAuxDyn.m
  event: EventInfoAuxDyn.eventNumber
label: {column: AnalysisJetsAuxDyn.HadronConeExclTruthLabelID, b: 5, c: 4, light: 0, tau: 15}
tracks:
  pt: sin(InDetTrackParticlesAuxDyn.theta) / abs(InDetTrackParticlesAuxDyn.qOverP)
  eta: -log(tan(InDetTrackParticlesAuxDyn.theta / 2))
  phi: InDetTrackParticlesAuxDyn.phi
  charge: sign(InDetTrackParticlesAuxDyn.qOverP)
  # The file measures d0 and z0 from the beam spot. Both are shifted to the hard-scatter vertex, which is the first.
  # ATLAS puts the perigee at (-d0 sin φ, d0 cos φ).
  d0: >-
    -InDetTrackParticlesAuxDyn.d0
    - (PrimaryVerticesAuxDyn.x[0] - EventInfoAuxDyn.beamPosX) * sin(InDetTrackParticlesAuxDyn.phi)
    + (PrimaryVerticesAuxDyn.y[0] - EventInfoAuxDyn.beamPosY) * cos(InDetTrackParticlesAuxDyn.phi)
  z0: InDetTrackParticlesAuxDyn.z0 + InDetTrackParticlesAuxDyn.vz - PrimaryVerticesAuxDyn.z[0]
  d0_error: sqrt(InDetTrackParticlesAuxDyn.definingParametersCovMatrixDiag[0])
  z0_error: sqrt(InDetTrackParticlesAuxDyn.definingParametersCovMatrixDiag[1])
  features:
    innermost_pixel_hits: {value: InDetTrackParticlesAuxDyn.numberOfInnermostPixelLayerHits, parity: even, optional: true}
    pixel_hits: {value: InDetTrackParticlesAuxDyn.numberOfPixelHits, parity: even, optional: true}
    pixel_holes: {value: InDetTrackParticlesAuxDyn.numberOfPixelHoles, parity: even, optional: true}
    pixel_shared_hits: {value: InDetTrackParticlesAuxDyn.numberOfPixelSharedHits, parity: even, optional: true}
    sct_hits: {value: InDetTrackParticlesAuxDyn.numberOfSCTHits, parity: even, optional: true}
    sct_holes: {value: InDetTrackParticlesAuxDyn.numberOfSCTHoles, parity: even, optional: true}
    sct_shared_hits: {value: InDetTrackParticlesAuxDyn.numberOfSCTSharedHits, parity: even, optional: true}
association:
  # The link to a track that thinning removed has the key 0 and the index 0.
  track_indices: >-
    where(AnalysisJetsAuxDyn.GhostTrack.m_persKey != 0, AnalysisJetsAuxDyn.GhostTrack.m_persIndex, -1)
references:
  dl1d:
    b: BTagging_AntiKt4EMPFlowAuxDyn.DL1dv01_pb[AnalysisJetsAuxDyn.btaggingLink.m_persIndex]
    c: BTagging_AntiKt4EMPFlowAuxDyn.DL1dv01_pc[AnalysisJetsAuxDyn.btaggingLink.m_persIndex]
    light: BTagging_AntiKt4EMPFlowAuxDyn.DL1dv01_pu[AnalysisJetsAuxDyn.btaggingLink.m_persIndex]
    optional: true
optional: [event]
