"""The parts of the Large Concept Model."""
