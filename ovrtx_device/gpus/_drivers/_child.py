"""Run one probe and print its result as one line of JSON. Usage: ``_child.py PROBE_FILE SEARCH_PATH...``."""

import json
import os
import runpy
import sys


def main() -> None:
    sys.path[:] = sys.argv[2:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # send anything that a driver prints to stderr, so that stdout holds only the JSON
    try:
        answer = runpy.run_path(sys.argv[1])["probe"]()
    except (OSError, ImportError) as error:
        answer = {"status": "unavailable", "detail": str(error)}
    except Exception as error:
        answer = {"status": "failed", "detail": str(error) or type(error).__name__}
    print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # skip the driver's exit handlers, which can hang or crash


if __name__ == "__main__":
    main()
