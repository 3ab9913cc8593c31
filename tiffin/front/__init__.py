"""HTTP: protocols, body codecs and admission. Nothing here imports torch."""
