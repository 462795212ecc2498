"""Linear layers and norms, from which every other pattern starts."""
