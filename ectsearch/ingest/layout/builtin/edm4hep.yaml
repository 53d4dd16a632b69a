# EDM4hep events as k4SimDelphes writes them. The format has no jet label: add one with `extends: edm4hep`.
# The first of two alternatives has the current branch names, and the second those of FCC's Winter2023 samples.
units: {momentum: GeV, length: mm}
jets:
  pt: hypot(Jet.momentum.x, Jet.momentum.y)
  eta: arcsinh(Jet.momentum.z / hypot(Jet.momentum.x, Jet.momentum.y))
  phi: arctan2(Jet.momentum.y, Jet.momentum.x)
  mass: Jet.mass
tracks:
  valid: ReconstructedParticles.charge != 0
  pt: &pt hypot(ReconstructedParticles.momentum.x, ReconstructedParticles.momentum.y)
  eta: &eta >-
    arcsinh(ReconstructedParticles.momentum.z
    / hypot(ReconstructedParticles.momentum.x, ReconstructedParticles.momentum.y))
  phi: &phi arctan2(ReconstructedParticles.momentum.y, ReconstructedParticles.momentum.x)
  charge: ReconstructedParticles.charge
  # k4SimDelphes writes one track per charged particle and one state per track, so tracks_begin indexes the states.
  d0:  # EDM4hep puts the perigee at (-D0 sin φ, D0 cos φ)
    - -_EFlowTrack_trackStates.D0[ReconstructedParticles.tracks_begin]
    - -EFlowTrack_1.D0[ReconstructedParticles.tracks_begin]
  # Z0 is measured from the detector's origin. The primary vertex is the mean Z0 of the event's tracks, weighted by
  # 1 / (variance of Z0 + D0²) to suppress displaced tracks.
  z0:
    - >-
      _EFlowTrack_trackStates.Z0[ReconstructedParticles.tracks_begin]
      - sum(_EFlowTrack_trackStates.Z0
      / ('_EFlowTrack_trackStates.covMatrix.values[21]'[9] + _EFlowTrack_trackStates.D0 ** 2))
      / sum(1 / ('_EFlowTrack_trackStates.covMatrix.values[21]'[9] + _EFlowTrack_trackStates.D0 ** 2))
    - >-
      EFlowTrack_1.Z0[ReconstructedParticles.tracks_begin]
      - sum(EFlowTrack_1.Z0
      / ('EFlowTrack_1.covMatrix[21]'[9] + EFlowTrack_1.D0 ** 2))
      / sum(1 / ('EFlowTrack_1.covMatrix[21]'[9] + EFlowTrack_1.D0 ** 2))
  # covMatrix is the lower triangle of the covariance of (D0, phi, omega, Z0, tanLambda, time).
  d0_error:
    - sqrt('_EFlowTrack_trackStates.covMatrix.values[21]'[ReconstructedParticles.tracks_begin][0])
    - sqrt('EFlowTrack_1.covMatrix[21]'[ReconstructedParticles.tracks_begin][0])
  z0_error:
    - sqrt('_EFlowTrack_trackStates.covMatrix.values[21]'[ReconstructedParticles.tracks_begin][9])
    - sqrt('EFlowTrack_1.covMatrix[21]'[ReconstructedParticles.tracks_begin][9])
  association: &association
    track_indices:
      - _Jet_particles.index[Jet.particles_begin:Jet.particles_end]
      - "'Jet#2.index'[Jet.particles_begin:Jet.particles_end]"
collections:
  neutrals:
    valid: ReconstructedParticles.charge == 0
    pt: *pt
    eta: *eta
    phi: *phi
    association: *association
    features:
      is_photon: {value: [ReconstructedParticles.PDG == 22, ReconstructedParticles.type == 22], parity: even}
