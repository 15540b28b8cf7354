"""Turn a download from a learning management system into submissions."""
