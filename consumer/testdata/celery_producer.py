import sys

from celery import Celery

url, queue = sys.argv[1:]
app = Celery(broker=url)
app.conf.broker_transport_options = {"confirm_publish": True}
for order_id, retries in [("order-1", 0), ("order-1", 1), ("order-2", 0)]:
    app.send_task("charge", task_id=order_id, queue=queue, retries=retries)
