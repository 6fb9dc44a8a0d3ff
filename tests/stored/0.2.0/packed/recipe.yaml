rounds:
- {steps: 6}
weight_quantization:
- modules: [layer.0.attention.self]
  bits: 4
  groups: 2
  symmetric: false
- modules: [word_embeddings, layer.1.attention.self]
  bits: 2
activation_quantization:
- modules: [layer.1.attention.self]
sparse_pruning:
- modules: [layer.0.attention.self.query, layer.1.attention.output.dense]
  keep: 0.6
row_pruning:
- modules: [layer.0.intermediate.dense]
  keep: 0.5
distillation: {mode: none}
training: {batch_size: 8, dropout: 0.0, lr: 0.001}
