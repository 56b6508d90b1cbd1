# The services of weft.service. See weft-serve(1), and run "systemctl reload weft" after a change.
# A service lets in only loopback until "allow" names other networks.

#metrics: 127.0.0.1:9471

services:
  # RDMA in front of a TCP server, here Redis.
  - run: proxy
    listen: rdma://:7471
    to: tcp://127.0.0.1:6379
    #allow: [192.0.2.0/24]

  # NFS over RDMA. For "transparent", first link /usr/share/weft/transparent.conf
  # into /etc/systemd/system/weft.service.d, and run "systemctl daemon-reload".
  #- run: nfs serve
  #  backend: 127.0.0.1
  #  allow: [192.0.2.0/24]
  #  transparent: true

  # SMB Direct.
  #- run: smb serve
  #  backend: 127.0.0.1
  #  allow: [192.0.2.0/24]
  #  transparent: true

  # Files from "weft send". Another directory needs ReadWritePaths= in the unit.
  #- run: receive
  #  listen: :7472
  #  directory: /var/lib/weft
  #  allow: [192.0.2.0/24]
