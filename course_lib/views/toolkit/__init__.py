"""What every lesson draws with: pictures, sketches, plots and widgets."""
