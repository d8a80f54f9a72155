"""Other tools' configs, translated into recipes at the door."""
