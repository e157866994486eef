"""The backend for OpenAI-compatible servers. The server masks, and the client validates."""
