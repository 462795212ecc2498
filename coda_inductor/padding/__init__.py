"""``coda.padding="skip"``: regions and attention on the live rows alone, where that can be shown to be right."""
