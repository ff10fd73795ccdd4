"""send_to_data_service, and the dataset that it returns. All of this runs in the trainer."""
