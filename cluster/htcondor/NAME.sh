#!/bin/bash
# Written by `ectsearch cluster htcondor`. ectsearch reads the allocated core count from OMP_NUM_THREADS.
set -euo pipefail
cd {{ working_directory | shell }}
exec {{ python | shell }} -m ectsearch {{ arguments | shell_words }}
