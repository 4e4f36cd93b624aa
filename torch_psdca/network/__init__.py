"""The network: its neurons, its standardisation, its stock layers and its columns' relevance."""
