"""From a config to objects. Each part of a run is chosen and connected here."""
