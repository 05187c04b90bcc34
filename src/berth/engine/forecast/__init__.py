"""What will happen, found by playing a copy of the engine forward. Nothing here changes a decision."""
