# ALICE simulation with the Zenodo column names. It has no errors, stores integers as floats and has the opposite d0 sign.
extends: zenodo
signature:
  lacks: [trk_d0err, trk_z0err]
  floats: [trk_charge]
tracks:
  d0: -trk_d0
# trk_vtx_index numbers vertices in order of occurrence, so it does not identify the primary vertex.
truth: {track_vertex: null, vertex_flight: null}
