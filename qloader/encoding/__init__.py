"""From a method and its settings to a plan that an engine runs, and back for gradients."""
