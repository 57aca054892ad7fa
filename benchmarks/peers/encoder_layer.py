import torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, 4, dropout=0).double()
