"""What the nodes can choose from: the drop-downs, the files behind them, and lists of LoRAs."""
