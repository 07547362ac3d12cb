"""``python -m ovrtx_device``: the same as the ``ovrtx-device`` command."""

from ovrtx_device.cli import main

raise SystemExit(main())
