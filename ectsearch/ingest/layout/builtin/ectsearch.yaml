# The columns of a prepared shard with the paper's schema. `layout/shards.py` adapts this layout to any other schema.
units: {momentum: GeV, length: mm}
jets: {pt: jet_pt, eta: jet_eta, phi: jet_phi, mass: jet_mass}
label: {column: flavour, b: 0, c: 1, light: 2}
tracks:
  pt: track_pt
  eta: track_eta
  phi: track_phi
  charge: track_charge
  d0: track_d0
  z0: track_z0
  d0_error: track_d0_error
  z0_error: track_z0_error
vertex_summary: {count: vertex_count, max_flight: vertex_max_flight, max_tracks: vertex_max_tracks}
truth:
  track_vertex: truth_track_vertex
  vertex_summary: {count: truth_vertex_count, max_flight: truth_vertex_max_flight, max_tracks: truth_vertex_max_tracks}
optional: [errors, vertices, truth]
