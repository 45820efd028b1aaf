"""`python -m detany3d`."""

from detany3d.cli.main import main

raise SystemExit(main())
