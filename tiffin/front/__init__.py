"""The front service, which owns HTTP: protocols, bodies and admission. Nothing here imports torch."""
