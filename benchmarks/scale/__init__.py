"""Every endpoint, page and command at usual and ten times usual size."""
