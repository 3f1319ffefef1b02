# Where no registry can be reached, these take the place of the public images, with the same
# paths, users and ports. scripts/private_engine.py builds them.
FROM scratch AS python
COPY debian /
ENV PATH=/usr/local/bin:/usr/bin:/usr/sbin LANG=C.UTF-8

FROM python AS rabbitmq
COPY servers /opt/servers
RUN useradd --uid 999 --system --create-home --home-dir /var/lib/rabbitmq rabbitmq \
 && sed -i 's/^SYS_PREFIX=.*/SYS_PREFIX=/' /opt/servers/lib/rabbitmq/sbin/rabbitmq-defaults \
 && mkdir -p /etc/rabbitmq/conf.d \
 && install -d -o rabbitmq /var/log/rabbitmq \
 && echo '[rabbitmq_management].' >/etc/rabbitmq/enabled_plugins \
 && echo 'log.console = true' >/etc/rabbitmq/conf.d/10-defaults.conf
ENV PATH=/opt/servers/lib/rabbitmq/sbin:/opt/servers/bin:$PATH HOME=/var/lib/rabbitmq
USER rabbitmq
CMD ["rabbitmq-server"]

FROM python AS prometheus
COPY servers/bin/prometheus /usr/bin/
RUN install -d -o nobody /prometheus
USER nobody
ENTRYPOINT ["prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]

FROM python AS pause
CMD ["sleep", "infinity"]
