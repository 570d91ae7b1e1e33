"""Operations that reduce each row of an array: softmax, RMS normalization and cross-entropy."""
