"""Compare the memory estimates of tasks with the measured peaks of their commands, on a library of any size.

    python -m benchmarks.memory LIBRARY [TITLE]...

LIBRARY is one that `benchmarks.features` filled, and a TITLE is a row of its table. Without titles, they are listed.
Before each row, all stored results except the model fits are removed.
"""

import argparse
from pathlib import Path

from benchmarks.feature_list import list_features
from benchmarks.features import format_measurements, prepare_library
from benchmarks.interfaces import CommandInterface
from nichelens.data.library import Library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("titles", metavar="TITLE", nargs="*")
    arguments = parser.parse_args()
    library = Library(arguments.library)
    features = {feature.title: feature for feature in list_features(library)}
    if not arguments.titles or set(arguments.titles) - features.keys():
        parser.exit(1, "\n".join(["The titles are:", *features, ""]))
    for title in arguments.titles:
        prepare_library(library, features[title])
        print(f"{title}: {format_measurements(CommandInterface(library).run_feature(features[title]))}", flush=True)


if __name__ == "__main__":
    main()
