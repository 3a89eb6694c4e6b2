"""What several topics need, each thing once. CONTRIBUTING.md lists the files."""
