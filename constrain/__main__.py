from constrain.cli import main

raise SystemExit(main())
