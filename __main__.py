"""`python -m longreach`, which is the form that `accelerate launch -m longreach` needs."""

from longreach.cli.main import main

raise SystemExit(main())
