"""Create the bundled sample from a file of jets: python scripts/make_sample.py training_data.root"""

import argparse
import tempfile
from pathlib import Path

from ectsearch.data.dataset import SAMPLE_DIRECTORY
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.writing import DataSetWriter

# A seed that users are unlikely to choose. Preparing the sample's training split again with the same seed would assign
# every jet to the training split.
SEED = -1
JET_COUNTS = {"train": 14_000, "valid": 3_000, "test": 3_000}
COMPACT_ENCODING = {
    "compression": "zstd",
    "compression_level": 19,
    "use_dictionary": False,
    "use_byte_stream_split": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, default=SAMPLE_DIRECTORY)
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        full_dataset = prepare([arguments.file], Path(temporary_directory) / "data", seed=SEED)
        writer = DataSetWriter(arguments.out, COMPACT_ENCODING)
        track_count = 0
        for split, jet_count in JET_COUNTS.items():
            jets = full_dataset.read_sample(split, jet_count)
            writer.write_split(split, [jets], jet_count)
            track_count += int(jets.track_counts.sum())
    overrides = {"path": arguments.file.name, "jets": sum(JET_COUNTS.values()), "tracks": track_count}
    writer.write_manifest(full_dataset.origin | {"files": [full_dataset.origin["files"][0] | overrides]})


if __name__ == "__main__":
    main()
