<?php
// Stores keys with libmemcached's placement. Arguments: compatible or consistent, PORT,PORT, the keys.

$isWeighted = $argv[1] === 'compatible';
$cache = new Memcached();
$cache->setOption(Memcached::OPT_BINARY_PROTOCOL, true);
$cache->setOption(Memcached::OPT_TCP_NODELAY, true);
if ($isWeighted) {
    $cache->setOption(Memcached::OPT_LIBKETAMA_COMPATIBLE, true);
} else {
    $cache->setOption(Memcached::OPT_DISTRIBUTION, Memcached::DISTRIBUTION_CONSISTENT);
}
foreach (explode(',', $argv[2]) as $index => $port) {
    $cache->addServer('127.0.0.1', (int) $port, $isWeighted ? $index + 1 : 0);
}
exit($cache->setMulti(array_fill_keys(array_slice($argv, 3), 'v')) ? 0 : 1);
