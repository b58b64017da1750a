"""How the self-tuned heads choose their members and their adaptation strategy."""
