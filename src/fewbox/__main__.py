"""`python -m fewbox`, which is also how torchrun starts it."""

from fewbox.cli import main

raise SystemExit(main())
