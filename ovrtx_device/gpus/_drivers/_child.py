"""The program of a probe's process: ``_child.py PROBE_FILE SEARCH_PATH...`` prints the answer as one line of JSON."""

import json
import os
import runpy
import sys


def main() -> None:
    sys.path[:] = sys.argv[2:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # drivers print what they like
    try:
        answer = runpy.run_path(sys.argv[1])["probe"]()
    except (OSError, ImportError) as error:
        answer = {"status": "unavailable", "detail": str(error)}
    except Exception as error:
        answer = {"status": "failed", "detail": str(error) or type(error).__name__}
    print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # a driver's exit handlers can hang or crash too


if __name__ == "__main__":
    main()
