# Each weight of a BERT's layers and word embeddings becomes -s, 0 or s, and is stored in 2 bits.
weight_quantization:
- {modules: [encoder.layer, word_embeddings], bits: 2, groups: 384}
activation_quantization:
- {modules: [encoder.layer], bits: 8}
training: {lr: 2e-4}
