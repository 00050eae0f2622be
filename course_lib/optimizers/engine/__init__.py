"""An optimizer's life cycle, which joins the other packages. Read `engine.py` first."""
