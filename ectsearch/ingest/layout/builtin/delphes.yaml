# Delphes output: one entry per event, with the branches Jet and Track.
units: {momentum: GeV, length: mm, unchecked: [track_z0]}  # pile-up tracks originate far from the primary vertex
jets: {pt: Jet.PT, eta: Jet.Eta, phi: Jet.Phi, mass: Jet.Mass}
label: {column: Jet.Flavor, b: 5, c: 4, light: [0, 1, 2, 3, 21], tau: 15}  # parton labels; 0 is an unmatched jet
tracks:
  pt: Track.PT
  eta: Track.Eta
  phi: Track.Phi
  charge: Track.Charge
  d0: Track.D0
  z0: Track.DZ
  d0_error: Track.ErrorD0
  z0_error: Track.ErrorDZ
  z0_origin: detector
association: {delta_r: 0.4}
optional: [errors]
