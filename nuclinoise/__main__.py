from nuclinoise.cli import main

raise SystemExit(main())
