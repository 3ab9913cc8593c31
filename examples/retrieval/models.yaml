embedder: sentence-transformers/all-MiniLM-L6-v2
reranker: cross-encoder/ms-marco-MiniLM-L6-v2
chat: HuggingFaceTB/SmolLM2-135M-Instruct
sparse: opensearch-project/opensearch-neural-sparse-encoding-doc-v2-distill
