"""Everything that imports SGLang or torch."""
