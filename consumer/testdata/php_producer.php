<?php
require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;
use PhpAmqpLib\Wire\AMQPTable;

[, $url, $queue] = $argv;
$at = parse_url($url);
$channel = (new AMQPStreamConnection($at['host'], $at['port'], $at['user'], $at['pass']))->channel();
$channel->confirm_select();
foreach (['order-1', 'order-1', 'order-2'] as $orderId) {
    $channel->basic_publish(new AMQPMessage('{}', [
        'message_id' => $orderId, 'delivery_mode' => 2,
        'application_headers' => new AMQPTable(['version' => 3]),
    ]), '', $queue);
}
$channel->wait_for_pending_acks();
