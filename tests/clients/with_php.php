<?php
// Uses the server on the given port for PHP's sessions, which speak the binary protocol.
// If that is a router, a second port is that of the server behind it.

function check(bool $holds, string $what): void
{
    if (!$holds) {
        fwrite(STDERR, "failed: $what\n");
        exit(1);
    }
}

$port = (int) $argv[1];
ini_set('session.save_handler', 'memcached');
ini_set('session.save_path', "127.0.0.1:$port");
ini_set('session.use_cookies', '0');
check((bool) ini_get('memcached.sess_binary_protocol'), 'sessions are binary');

foreach ([1, 2, 3] as $visit) {
    session_id('visitor');
    check(session_start(), 'start');
    $_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
    check($_SESSION['visits'] === $visit, "visit $visit");
    check(session_write_close(), 'close');
}

$cache = new Memcached();
$cache->addServer('127.0.0.1', $port);
check($cache->getVersion() === ["127.0.0.1:$port" => '1.6.45'], 'version');
$store = new Memcached();
$store->addServer('127.0.0.1', (int) ($argv[2] ?? $port));
check(current($store->getStats())['curr_items'] === 1, 'the lock is gone');
check($store->getAllKeys() === ['memc.sess.key.visitor'], 'all keys');

session_id('visitor');
check(session_start() && session_destroy(), 'destroy');
check($cache->get('memc.sess.key.visitor') === false, 'the session is gone');
