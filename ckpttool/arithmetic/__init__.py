"""Operations from one checkpoint to another."""
