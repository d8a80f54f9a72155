# Continue audio codes: input_ids is the context, and only labels, the continuation, is trained.
# For synthetic pairs, run: python examples/make_audio_pairs.py
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  vocab_size: 49408 # 49,152 text tokens and 256 codes. The new rows are trained beside the adapter.
data:
  sources: final_rvq_pairs/*_rvq_pairs.pt
  format: pairs
  max_length: 1024
training: {epochs: 5}
