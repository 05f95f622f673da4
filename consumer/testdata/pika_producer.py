import sys

import pika

url, queue = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
channel.confirm_delivery()
for order_id in ["order-1", "order-1", "order-2"]:
    channel.basic_publish("", queue, b"{}", pika.BasicProperties(
        message_id=order_id, delivery_mode=2, headers={"version": 3}))
