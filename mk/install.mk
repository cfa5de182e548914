# Installs the programs, libclient and the systemd service, and packages them.
.PHONY: install uninstall deb
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
UNITDIR ?= $(PREFIX)/lib/systemd/system
SYSUSERSDIR ?= $(PREFIX)/lib/sysusers.d
MANDIR ?= $(PREFIX)/share/man
DOCDIR ?= $(PREFIX)/share/doc/latentd
COMPLETIONDIR ?= $(PREFIX)/share/bash-completion/completions

# The dynamic linker and systemd search only these two. Under any other prefix, nothing outside it is touched.
SYSTEM_PREFIX := $(filter /usr /usr/local,$(PREFIX:/=))
SYSCONFDIR ?= $(if $(SYSTEM_PREFIX),/etc,$(PREFIX)/etc)
CONFIG_FILE := $(SYSCONFDIR)/latent/latentd.conf
DAEMON_COMMAND := $(BINDIR)/latentd$(if $(filter-out /etc,$(SYSCONFDIR)), --config $(CONFIG_FILE))
LIVE_SYSTEM = $(if $(DESTDIR),,$(and $(SYSTEM_PREFIX),$(filter 0,$(shell id -u))))
VERSION := $(shell sed -n 's/.*LT_VERSION "\(.*\)"/\1/p' base/version.h)

staged = $(call quote,$(DESTDIR)$(1))
write_file = install -D -m 644 /dev/stdin $(call staged,$(1))
MANUALS := $(notdir $(wildcard packaging/man/*))
manual_path = $(MANDIR)/man$(subst .,,$(suffix $(1)))/$(1)
# The manual keeps its folders, so that its links work where it is installed.
DOCS := README.md CHANGELOG.md docs/grafana.json $(wildcard docs/*.md docs/internals/*.md)
reload_systemd = if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi

define install_manual
packaging/manual.sh $(BUILD)/bin/$(basename $(1)) packaging/man/$(1) | sed 's|@DOCDIR@|$(DOCDIR)|' \
	| $(call write_file,$(call manual_path,$(1)))
install -D -m 644 packaging/completion.bash $(call staged,$(COMPLETIONDIR)/$(basename $(1)))

endef

define install_template
sed -e 's|^ExecStart=[^ ]*|ExecStart=$(BINDIR)/latentd|' -f systemd/template.sed -e 's|@SYSCONFDIR@|$(SYSCONFDIR)|' \
	systemd/latentd.$(1) | $(call write_file,$(UNITDIR)/latentd@.$(1))
endef

install: all
	install -D -m 755 -t $(call staged,$(BINDIR)) $(PROGRAMS)
	install -D -m 644 -t $(call staged,$(LIBDIR)) $(LIBRARY)
	ln -sf $(notdir $(LIBRARY)) $(call staged,$(LIBDIR)/liblatent-client.so)
	install -d $(call staged,$(LIBDIR)/latent)
	ln -sf ../$(notdir $(LIBRARY)) $(call staged,$(LIBDIR)/latent/libclient.so)
	install -D -m 644 -t $(call staged,$(INCLUDEDIR)/latent) client/include/latent/*.h
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@VERSION@|$(VERSION)|' \
		-e 's|@RPATH@|$(if $(SYSTEM_PREFIX),, -Wl$(comma)-rpath$(comma)$${libdir})|' client/lib/latent-client.pc.in \
		| $(call write_file,$(LIBDIR)/pkgconfig/latent-client.pc)
	sed 's|^ExecStart=[^ ]*|ExecStart=$(DAEMON_COMMAND)|' systemd/latentd.service \
		| $(call write_file,$(UNITDIR)/latentd.service)
	sed 's|^ExecStart=[^ ]*|ExecStart=$(BINDIR)/latent|' systemd/latent-http.service \
		| $(call write_file,$(UNITDIR)/latent-http.service)
	install -D -m 644 -t $(call staged,$(UNITDIR)) systemd/latentd.socket systemd/latent-http.socket
	$(call install_template,service)
	$(call install_template,socket)
	$(foreach page,$(MANUALS),$(call install_manual,$(page)))
	for page in $(DOCS); do install -D -m 644 $$page $(call staged,$(DOCDIR))/$$page || exit; done
	$(if $(XGRAMMAR_LIBS),install -D -m 644 $(call quote,$(XGRAMMAR)/LICENSE) $(call staged,$(DOCDIR)/LICENSE.xgrammar))
	install -D -m 644 systemd/latentd.sysusers $(call staged,$(SYSUSERSDIR)/latentd.conf)
	@if [ -e $(call staged,$(CONFIG_FILE)) ] || [ -L $(call staged,$(CONFIG_FILE)) ]; then \
		echo 'Kept the existing '$(call staged,$(CONFIG_FILE)); \
	else \
		install -v -D -m 644 systemd/latentd.conf $(call staged,$(CONFIG_FILE)); \
	fi
	$(if $(LIVE_SYSTEM),ldconfig)
	$(if $(LIVE_SYSTEM),if command -v systemd-sysusers >/dev/null; then systemd-sysusers $(SYSUSERSDIR)/latentd.conf; fi)
	$(if $(LIVE_SYSTEM),$(reload_systemd))
	$(if $(CUDA_NVCC),,@echo 'This build is CPU-only, and latentd.service asks for --device cuda: change that to use it.')

# The configuration, the models and the service's user stay.
uninstall:
	rm -f $(foreach program,$(notdir $(PROGRAMS)),$(call staged,$(BINDIR)/$(program)))
	rm -f $(foreach name,$(notdir $(LIBRARY)) liblatent-client.so latent/libclient.so pkgconfig/latent-client.pc,$(call staged,$(LIBDIR)/$(name)))
	rm -f $(foreach name,$(notdir $(wildcard client/include/latent/*.h)),$(call staged,$(INCLUDEDIR)/latent/$(name)))
	rm -f $(foreach name,.service .socket @.service @.socket,$(call staged,$(UNITDIR)/latentd$(name)))
	rm -f $(foreach name,.service .socket,$(call staged,$(UNITDIR)/latent-http$(name)))
	rm -f $(foreach page,$(MANUALS),$(call staged,$(call manual_path,$(page))) $(call staged,$(COMPLETIONDIR)/$(basename $(page))))
	rm -f $(call staged,$(SYSUSERSDIR)/latentd.conf)
	@rm -f $(foreach name,$(DOCS) LICENSE.xgrammar,$(call staged,$(DOCDIR)/$(name)))
	@for dir in $(call staged,$(LIBDIR)/latent) $(call staged,$(INCLUDEDIR)/latent) \
		$(foreach name,/docs/internals /docs /,$(call staged,$(DOCDIR)$(name))); do \
		[ ! -d "$$dir" ] || rmdir --ignore-fail-on-non-empty "$$dir"; \
	done
	$(if $(LIVE_SYSTEM),ldconfig)
	$(if $(LIVE_SYSTEM),$(reload_systemd))

DEB_DIR ?= $(BUILD)/deb

deb: xgrammar
	@scripts/setup.sh build deb
	@$(MAKE) $(JOBS) all
	@rm -rf $(DEB_DIR)/stage $(DEB_DIR)/*latent*.deb
	@$(MAKE) --silent install DESTDIR=$(abspath $(DEB_DIR))/stage PREFIX=/usr \
		LIBDIR=/usr/lib/$$(dpkg-architecture -q DEB_HOST_MULTIARCH)
	@packaging/deb/build.sh $(DEB_DIR)/stage $(DEB_DIR) $(VERSION) $(CUBLAS)
	@rm -r $(DEB_DIR)/stage
